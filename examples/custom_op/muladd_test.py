import unittest
from pathlib import Path

import torch

torch.ops.load_library(Path(__file__).with_name("muladd.so"))


class MulAddTest(unittest.TestCase):
    def test_result(self):
        result = torch.ops.example.muladd(torch.tensor([2.0]), torch.tensor([3.0]), 1)
        self.assertEqual(result.tolist(), [7.0])

    def test_error_reaches_python(self):
        with self.assertRaisesRegex(RuntimeError, "the shapes differ"):
            torch.ops.example.muladd(torch.ones(1), torch.ones(2), 0)

    def test_kernel(self):
        with self.assertRaisesRegex(RuntimeError, "must be on a GPU"):
            torch.ops.example.twice(torch.ones(1))
        if torch.cuda.is_available():
            self.assertEqual(torch.ops.example.twice(torch.ones(2).cuda()).tolist(), [2.0, 2.0])


if __name__ == "__main__":
    unittest.main()
