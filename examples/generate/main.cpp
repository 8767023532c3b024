// Continues a prompt of token ids: generate MODEL_FOLDER ID...
#include <tenon/engine.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 3) throw tenon::InvalidInput("usage: generate MODEL_FOLDER ID...");
  std::vector<tenon::TokenId> prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  tenon::Engine engine({.model = argv[1]});
  engine.add_request(prompt, {.max_tokens = 16});
  while (engine.has_unfinished_requests()) {
    for (const tenon::TokenOutput& output : engine.step()) std::cout << output.token_id << ' ' << std::flush;
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
