"""Small artifacts to put in a store, and ways to damage them."""

from rlpipe.config.control import ControlPipeline
from rlpipe.store.artifact import Recipe


def settings_named(name, **more):
    return ControlPipeline.model_validate({"name": name, "data": {"path": "log.csv"}, **more})


def writing(files):
    def make(workspace):
        for name, content in files.items():
            (workspace.out / name).parent.mkdir(exist_ok=True)
            (workspace.out / name).write_bytes(content)
        return {"files": len(files)}

    return make


def build(store, label, stage="pretrain", files=None, parents=()):
    recipe = Recipe(stage, {"label": label}, parents={p.reference: p.reference for p in parents})
    return store.build(recipe, writing(files or {"weights": label.encode()}))[0]


def key_ending(store, prefix, ending):
    (key,) = (key for key in store.keys(prefix) if key.endswith(ending))
    return key


def truncate(store, key):
    content = store.read(key)
    store.write(key, content[: len(content) // 2])


def flip_a_bit(store, key):
    content = bytearray(store.read(key))
    content[-4] ^= 1
    store.write(key, bytes(content))


def lose(store, key):
    store.delete(key)


DAMAGES = [truncate, flip_a_bit, lose]
