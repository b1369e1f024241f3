"""The INT8 strategy: what it needs, and what it adds to the key. It imports nothing heavy."""

from orchestrator.data.files import DataSource, label_files, samples_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Model, Route
from orchestrator.strategies.base import Attempts, BuildInputs, Strategy


class Int8Strategy(Strategy):
    gates = ("int8",)

    @property
    def unused_options(self) -> set[str]:
        return set()

    @property
    def samples(self) -> None:
        """The accuracy gate reads the samples itself, and skips unreadable ones."""

    def require_inputs(self, model: Model, route: Route) -> None:
        options = self.options
        if not options.calib:
            raise Blocked(
                "INT8 needs calibration data.",
                "Give --calib a folder of 500 or more typical pictures, or a TensorRT cache.",
            )
        if not options.calib.exists():
            raise InputError(f"{options.calib} does not exist.", "Check the path given to --calib.")
        if not model.preprocessing and (options.calib.is_dir() or samples_of(options)):
            raise Blocked(
                f"{model.name} declares no preprocessing, so pictures cannot be fed to it.",
                "Give it a preset or a preprocessing table, "
                "or give --calib a TensorRT cache alone.",
            )
        if route.name == "native" and not options.calib.is_dir():
            raise Blocked(
                "The Caffe and UFF parsers name tensors their own way, so a calibration cache "
                f"cannot be checked against {model.name}.",
                "Give --calib a folder of pictures.",
            )
        if options.labels and not model.head.is_detector:
            raise InputError(
                f"--labels holds boxes, but {model.name} is not declared as a detector.",
                "Leave out --labels, or give the model a preset or a layout.",
            )
        if options.labels and not samples_of(options) and not options.calib.is_dir():
            raise InputError("--labels has no pictures to go with.", "Name them with --samples.")

    def data_sources(self) -> dict[str, DataSource]:
        options = self.options
        images = {"calib": options.calib, "samples": samples_of(options)}
        sources = {role: DataSource(path) for role, path in images.items() if path}
        if options.labels:
            sources["labels"] = DataSource(options.labels, label_files)
        return sources

    def rewrites_graph(self, route: Route) -> bool:
        if not route.tensorrt.strongly_typed:
            raise Blocked(
                f"{route.tensorrt} calibrates INT8 while it builds, from an FP32 graph.",
                "For a Q/DQ graph, use --generation trt11 or rtx.",
            )
        return True

    def start(self, inputs: BuildInputs) -> Attempts:
        from orchestrator.strategies.int8_attempts import Int8Attempts

        self.require_inputs(inputs.model, inputs.route)
        with inputs.log.stage("preparing INT8"):
            return Int8Attempts(inputs, self.options)
