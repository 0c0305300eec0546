"""MPI, through mpi4py and without torch. Its calls can be neither tapped nor released, so ranks vote ahead of them."""
