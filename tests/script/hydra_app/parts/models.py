from torch import nn


class Wide(nn.Linear):
    edition = "first"

    def __init__(self, width):
        super().__init__(8, width)
