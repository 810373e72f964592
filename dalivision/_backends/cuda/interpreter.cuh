// Takes frames through their programs. A team of blocks works on a frame, and has scratch memory of its own.

template <class T> inline T* pointer(i64 address) { return reinterpret_cast<T*>(address); }

inline void run_job(const Call& call, const Job& job, int team, int block) {
  u8* memory = pointer<u8>(call.scratch) + team * (2 * call.frame_size + call.kept_size + call.work_size);
  u8 *spare = memory, *other = memory + call.frame_size, *kept = other + call.frame_size;
  Work work{block * BLOCK_THREADS, int(call.blocks) * BLOCK_THREADS, 0, 0, 0, int(job.frame_index),
            {kept + call.kept_size, call.work_size}, {kept, call.kept_size}};
  Frame source{pointer<u8>(job.address), u64(job.channel_stride), u32(job.row_stride), u32(job.pixel_stride),
               int(job.channels), int(job.height), int(job.width)};
  int itemsize = int(job.itemsize), ahead = int(call.pass);  // how many passes come before this launch's
  for (i64 at = job.program, end = at + job.length;;) {
    const double* header = pointer<double>(call.programs) + at;
    Sequence args{nullptr, nullptr};
    int kernel = gather_of_size(itemsize);  // if the program ends without having written the result
    Frame target = source;
    if (at < end) {
      args = {header + HEADER, pointer<float>(call.rounded_programs) + at + HEADER};
      at += HEADER + int(header[ARG_COUNT]);
      kernel = int(header[KERNEL_NUMBER]), itemsize = int(header[ITEMSIZE]);
      target.channels = int(header[CHANNELS]);
      target.height = int(header[HEIGHT]), target.width = int(header[WIDTH]);
    }
    if (kernel == CROP) {
      int top = int(args.exact[0]), left = int(args.exact[1]);
      if (min(top, left) < 0 || top + target.height > source.height || left + target.width > source.width) fail();
      target.address = &source.at<u8>(0, top, left);
      source = target;
      continue;
    }
    target = planar(spare, target.channels, target.height, target.width, itemsize);
    i64 size = target.values() * itemsize;
    if (at == end ? size != job.output_size : size > call.frame_size) fail();
    if (at == end) target.address = pointer<u8>(job.output), target.channel_stride = job.output_channel_stride;
    if (at == end && job.is_interleaved) {
      if (i64(target.row_stride) * target.channels >> 32) fail();
      target.channel_stride = itemsize, target.row_stride *= target.channels, target.pixel_stride *= target.channels;
    }
    work.passes = passes_of(kernel), work.due = call.pass == ALL_PASSES ? ALL_PASSES : ahead;
    if (call.pass == ALL_PASSES || ahead < work.passes) {
      run_kernel(kernel, work, source, target, args, pointer<u8>(call.constants + job.constants));
      if (call.pass != ALL_PASSES) return;
    }
    if (at == end) return;
    ahead -= work.passes, source = target;
    spare = other, other = target.address;
  }
}

inline void run_block(const Call& call, int block) {
  int team = block / int(call.blocks);
  if (team >= call.teams) return;
  const Job* jobs = pointer<Job>(call.jobs);
  // Each team starts on a job of its own. One that runs whole programs then takes the next that is left.
  for (i64 index = team; index < call.job_count; index = call.teams + next_ticket(pointer<int>(call.counter))) {
    run_job(call, jobs[index], team, block % int(call.blocks));
    if (call.pass != ALL_PASSES) return;
  }
}

#ifdef __CUDACC__

// DALI passes its output and its input as Numba does an array: seven words, of which the fifth is the data.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    interpret(i64, i64, i64, i64, void*, i64, i64, i64, i64, i64, i64, const Call* call, i64, i64) {
  run_block(*call, blockIdx.x);
}

#else

// Takes what cuLaunchKernel does, and returns whether it succeeded.
extern "C" bool interpret(int blocks, void** arguments) try {
  for (int block = blocks - 1; block >= 0; block--) run_block(**static_cast<const Call**>(arguments[11]), block);
  return true;
} catch (const Failure&) {
  return false;
}

#endif
