# torch.optim.LBFGS, with a line search. Best with large batches.
_target_: torch.optim.LBFGS
line_search_fn: strong_wolfe
