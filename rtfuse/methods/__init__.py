"""The fusion methods. Each package holds one method's kernels, network and runner."""
