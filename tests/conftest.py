import torch

torch.set_num_threads(1)  # the models are tiny, and test processes run side by side
