"""TensorIR kernels. Only `kernel`, `space` and `interface` can be imported without loading TVM's compiler."""
