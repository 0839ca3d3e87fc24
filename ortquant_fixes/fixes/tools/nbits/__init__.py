"""MatMulNBitsQuantizer, its predecessor MatMul4BitsQuantizer, and MatMulBnb4Quantizer."""
