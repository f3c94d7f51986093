"""AMD Instinct GPUs, through the files of the amdgpu driver alone."""
