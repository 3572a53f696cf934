//! The variables that tell compilers and build systems which GPU to build for.

use std::collections::BTreeMap;

use super::{Target, Vendor};

impl Target {
    /// The variables through which compilers and build systems learn the target.
    pub fn build_variables(&self) -> BTreeMap<String, String> {
        let mut variables =
            vec![("GPU_TARGET", self.to_string()), ("GPU_VENDOR", self.vendor().name().into())];
        match self.vendor() {
            Vendor::Rocm => variables.extend(
                [
                    "AMDGPU_TARGETS",
                    "CMAKE_HIP_ARCHITECTURES",
                    "GPU_ARCHS",
                    "GPU_TARGETS",
                    "HCC_AMDGPU_TARGET",
                    "PYTORCH_ROCM_ARCH",
                ]
                .map(|name| (name, self.to_string())),
            ),
            Vendor::Cuda => {
                let number = self.0.trim_start_matches("sm_");
                let (major, minor) = number.split_at(number.trim_end_matches(['a', 'f']).len() - 1);
                variables.extend([
                    ("CMAKE_CUDA_ARCHITECTURES", format!("{number}-real")),
                    ("CUDAARCHS", format!("{number}-real")),
                    ("TORCH_CUDA_ARCH_LIST", format!("{major}.{minor}")),
                ]);
            }
            Vendor::Xpu => variables.push(("TORCH_XPU_ARCH_LIST", self.to_string())),
        }
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
