"""What the stand-in computes. Its block size picks the stand-in's fault."""

from tvm.script import tirx as T

from tunefarm import Space, TirKernel, Workload


@T.prim_func(s_tir=True)
def add(A: T.Buffer((128,), "float32"), B: T.Buffer((128,), "float32")):
    for i in range(128):
        with T.sblock("B"):
            v = T.axis.spatial(128, i)
            T.reads(A[v])  # TVM would refuse to bind a block that says it reads what it writes.
            B[v] = B[v] + A[v]


def bind(sch, config):
    blocks, threads = sch.split(sch.get_loops(sch.get_sblock("B"))[0], [None, config["threads"]])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")


workload = Workload("add", TirKernel(add, bind), Space({"threads": [64, *range(33, 38)]}))
