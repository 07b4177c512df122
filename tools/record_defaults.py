"""Record the defaults of transformers' config classes for the families that `load_layer` knows.

Run it with the newest transformers after adding a family to python/moiety/_checkpoint/families.py. It prints
the new python/moiety/_checkpoint/defaults.json.
"""

import json

from moiety._checkpoint.families import FAMILIES, transformers_defaults


def main() -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(transformers_defaults(name))}" for name in sorted(FAMILIES)]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
