// Numbers as people type them. An <input type="number"> drops a decimal comma, and reports invalid text as empty.
const NUMBER_PATTERN = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
const AMBIGUOUS_COMMA_PATTERN = /^[+-]?[1-9]\d{0,2},\d{3}$/;

/** Parse `text`, which may have a decimal point or comma. Throws a RangeError if it is invalid or ambiguous. */
export function parseNumber(text) {
  const normalized = text.trim().replace("\u2212", "-");
  const decimalText = normalized.replace(",", ".");
  if (AMBIGUOUS_COMMA_PATTERN.test(normalized)) {
    throw new RangeError(`"${text}" is ambiguous; write ${normalized.replace(",", "")} or ${decimalText}`);
  }
  if (!NUMBER_PATTERN.test(normalized) || !Number.isFinite(Number(decimalText))) {
    throw new RangeError(`"${text}" is not a number; write one such as 37.5`);
  }
  return Number(decimalText);
}
