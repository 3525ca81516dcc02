import types

GREETING = "hello"
_MODEL = "MiniCPMV4_6ForConditionalGeneration"


class MiniCPMV4_6ProcessingInfo:
    def get_num_image_tokens(self, size):
        return size.width * size.height // 16


ModelRegistry = types.SimpleNamespace(
    get_supported_archs=lambda: [_MODEL],
    models={_MODEL: types.SimpleNamespace(load_model_cls=lambda: MiniCPMV4_6ProcessingInfo)},
)
