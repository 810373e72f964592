"""A model of CUDA, on which the package's GPU branch runs without a GPU.

It shows whether DALI's GPU operators accept their input; the order of all work; launches, copies, host
waits and allocations; and which files reach nvJPEG. It cannot show pixels or GPU time, since kernels are
not executed. It needs Linux on x86-64, g++ and binutils, but no CUDA headers.

- `cuda_standin` stands in for CUDA behind the real DALI binary.
- `torch_cuda` stands in for torch's CUDA tensors and streams.
- `order` finds races in a recording.
- `process` keeps all of that in a process of its own.
"""
