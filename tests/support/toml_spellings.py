"""Random spellings of one TOML document, with a numbered comment wherever TOML allows one."""

import itertools
import json


class TomlSpeller:
    """Spells nested dicts with headers, dotted keys and inline tables, chosen by the generator `rng`."""

    def __init__(self, rng):
        self._rng, self._comment_numbers = rng, itertools.count()

    def spell_document(self, document):
        rng = self._rng
        lines, *sections = self._spell_table((), document)
        rng.shuffle(sections)
        text = "\n".join([*lines, *itertools.chain(*sections), *self._spell_comment_lines()])
        text += rng.choice(["", "\n", "\n\n"])
        return rng.choice(["", "\ufeff"]) + text.replace("\n", rng.choice(["\n", "\r\n"]))

    def _spell_comment(self):
        return f"# c{next(self._comment_numbers)}: " + self._rng.choice(["°C", "[a]", "b = {", "it's", '"'])

    def _spell_comment_lines(self):
        return self._rng.choice([[], [""], [self._spell_comment()], ["", self._spell_comment()]])

    def _spell_statement(self, statement):
        suffix = self._rng.choice(["", " ", f"  {self._spell_comment()}"])
        return [*self._spell_comment_lines(), self._rng.choice(["", "", "\t"]) + statement + suffix]

    def _spell_key(self, path):
        parts = (self._rng.choice(["{}", "{}", '"{}"', "'{}'"]).format(name) for name in path)
        return self._rng.choice([".", ".", " . "]).join(parts)

    def _spell_pairs(self, path, value):
        if not isinstance(value, dict):
            source = json.dumps(value)
        elif value and self._rng.random() < 0.5:
            return [pair for key, item in value.items() for pair in self._spell_pairs((*path, key), item)]
        else:
            pairs = [pair for key, item in value.items() for pair in self._spell_pairs((key,), item)]
            source = self._rng.choice(["{{{}}}", "{{ {} }}"]).format(", ".join(pairs))
        return [self._spell_key(path) + self._rng.choice([" = ", "="]) + source]

    def _spell_table(self, path, table):
        """Return the lines of `table`, followed by the lines of each sub-table that has its own header."""
        pairs, sections = [], []
        for key, value in table.items():
            if isinstance(value, dict) and self._rng.random() < 0.6:
                sections += self._spell_table((*path, key), value)
            else:
                pairs += self._spell_pairs((key,), value)
        self._rng.shuffle(pairs)
        if path and (pairs or not sections or self._rng.random() < 0.5):
            pairs.insert(0, f"[{self._spell_key(path)}]")
        return [[line for pair in pairs for line in self._spell_statement(pair)], *sections]
