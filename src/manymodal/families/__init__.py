"""One module for each family of models. Families deal in text and media."""

from manymodal.families.torchvision_check import torchvision_fault

torchvision_fault()  # before any family imports a part of transformers that would trip over a broken one
