from tenon._cli import main

main()
