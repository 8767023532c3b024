#pragma once

namespace tenon::bench {

/// What a device can sustain.
struct Peaks {
  double bytes_per_second;
  double flops_per_second;
};

/// Of Tenon's threads, by loops that only read and only multiply, in the widest instructions that the processor has.
Peaks measure_host_peaks();

}  // namespace tenon::bench
