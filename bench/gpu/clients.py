"""This stage runs throughput.py, if the packages of a whole `ModelWorker` are there."""

from bench.gpu.cases import Case, run_cases, stage_flags

_WORKER_PACKAGES = ("accelerate", "cachetools", "gguf", "llguidance", "psutil", "pydantic")


def main() -> None:
    flags = stage_flags()
    is_quantized = not {"int4", "int8"}.isdisjoint(flags.dtypes)
    needs = (*_WORKER_PACKAGES, "bitsandbytes") if is_quantized else _WORKER_PACKAGES

    def compare() -> str | None:
        from bench.gpu import throughput

        if flags.rehearse:
            return "Nothing was measured. The tests rehearse this stage on the CPU."
        throughput.compare(flags.folder, flags.dtypes, flags.device, flags.new_tokens)
        return None

    run_cases([Case("1 client and 32 clients", compare, needs)])


if __name__ == "__main__":
    main()
