def test_x():
    import torch, sys
    ep=torch.export.export(torch.nn.Linear(2,2),(torch.ones(1,2),))
    import torchao.quantization.pt2e.quantize_pt2e
    import executorch.exir as e; e.to_edge(ep).to_executorch()
    import executorch.runtime, executorch.kernels.quantized, executorch.devtools, ethosu.vela.vela, ethosu.regor, tosa_serializer, tosa_reference_model
