"""The exercise `triton_flash`."""

from mha_book.grader.cases import Case
from mha_book.grader.kernels.attention import ONLINE_SOFTMAX, AttentionKernel


class Flash(AttentionKernel):
    families = (ONLINE_SOFTMAX,)

    def cases(self) -> list[Case]:
        return [*super().cases(), self.long_tail()]

    def long_tail(self) -> Case:
        """Each tile after the first adds too little to change a float16 sum."""
        inputs = self.qkv(1, 1, 1, 8192, 16)
        q, k, v = inputs.values()
        q[...], q[..., 0], k[..., 0], k[:, :, 0, 0] = 0, 1, 0, 50.5
        v[...] = 1 + v / 16
        why = "One key has 97% of the weight, and 8,191 others share the rest."
        return self.case(inputs, why_float16_fails=why, drift=0.5)

    def large(self) -> Case:
        return self.case(self.qkv(1, 1, 256, 256, 64))
