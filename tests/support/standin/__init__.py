"""A model of CUDA, on which the package's GPU branch runs without a GPU.

It shows the pixels of our own kernels, by executing their g++ build; whether DALI's GPU operators accept
their input; the order of all work; launches, copies, host waits and allocations; what invalidates a graph
capture; and which files reach nvJPEG. It cannot show GPU time, or the pixels of DALI's kernels and of nvJPEG.
It needs Linux on x86-64, g++ and binutils, but no CUDA headers.

- `cuda_standin` stands in for CUDA behind the real DALI binary and NVIDIA's real bindings.
- `torch_cuda` stands in for torch's CUDA tensors and streams.
- `nvrtc` stands in for a chosen release of NVRTC.
- `order` finds races in a recording.
- `process` keeps all of that in a process of its own.
- `helpers` has the recipes and the assertions that tests on it share.
"""
