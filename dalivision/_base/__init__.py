"""What every layer needs: options, errors, CUDA, forks, and the versions of our dependencies."""
