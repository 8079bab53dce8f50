// Runtime layers, read by the rules of Envoy's runtime.
import { quote } from '../util/text';
import { envoy, type google } from '../wire/generated/runtime';
import { FieldError, type Validation } from './validation';

const MAX_NESTING = 100;
/** Every key repeats those above it, so their total can be far more than the layer's size. */
const MAX_KEY_TEXT = 16 * 1024 * 1024;
const DENOMINATOR_NAMES = ['HUNDRED', 'TEN_THOUSAND', 'MILLION'];
const DECIMAL = /^\d+(?:\.\d+)?$/;

/** @internal */
export function validateRuntime(bytes: Uint8Array, check: Validation): RuntimeLayer {
  const { name, layer } = check.decode(envoy.service.runtime.v3.Runtime, bytes);
  return { name, values: flattenLayer('layer', layer ? toObject(layer) : {}) };
}

/** @internal Throws a FieldError, whose path begins with `field`. */
export function flattenLayer(field: string, layer: object): RuntimeLayer['values'] {
  const values = Object.create(null) as Record<string, RuntimeValue>;
  let keyText = 0;
  const walk = (object: object, prefix: string, depth: number): void => {
    if (depth > MAX_NESTING) throw new FieldError(`${field} is nested over ${MAX_NESTING} deep`);
    for (const [name, value] of Object.entries(object) as [string, unknown][]) {
      const key = prefix + name;
      const reject = (problem: string): never => {
        throw new FieldError(`${field}[${quote(key)}] ${problem}`);
      };
      keyText += key.length;
      if (keyText > MAX_KEY_TEXT) {
        throw new FieldError(`${field} has keys that add up to over the limit of 16 MiB`);
      }
      if (typeof value === 'string' || typeof value === 'number' || typeof value === 'boolean') {
        values[key] = value;
      } else if (typeof value !== 'object' || value === null || Array.isArray(value)) {
        reject('must be a string, a number, a boolean or an object');
      } else if ('numerator' in value || 'denominator' in value) {
        values[key] = readFraction(value, reject);
      } else {
        walk(value, `${key}.`, depth + 1);
      }
    }
  };
  walk(layer, '', 0);
  return Object.freeze(values);
}

/** @internal A number that is not negative, or a string that spells one, rounded down. */
export function integerOf(value: unknown): number | undefined {
  const number = typeof value === 'string' && DECIMAL.test(value.trim()) ? Number(value) : value;
  return typeof number === 'number' && number >= 0 && number < Infinity
    ? Math.floor(number)
    : undefined;
}

/** @internal From 0 to 1. An integer is a percentage. */
export function fractionOf(value: RuntimeValue | undefined): number | undefined {
  if (typeof value === 'object') return Math.min(value.numerator / value.denominator, 1);
  const percent = integerOf(value);
  return percent === undefined ? undefined : Math.min(percent / 100, 1);
}

/** @internal */
export function booleanOf(value: RuntimeValue | undefined): boolean | undefined {
  if (typeof value !== 'string') return typeof value === 'boolean' ? value : undefined;
  const word = value.trim().toLowerCase();
  return word === 'true' || word === 'false' ? word === 'true' : undefined;
}

/** A FractionalPercent in JSON, where an enum is a name or a number. */
function readFraction(
  { numerator = 0, denominator = 0 }: { numerator?: unknown; denominator?: unknown },
  reject: (problem: string) => never,
): RuntimeValue {
  const choice = DENOMINATOR_NAMES.findIndex(
    (name, number) =>
      denominator === number ||
      (typeof denominator === 'string' && denominator.toUpperCase() === name),
  );
  if (choice < 0) reject(`has a denominator that is not one of ${DENOMINATOR_NAMES.join(', ')}`);
  return Object.freeze({
    numerator: integerOf(numerator) ?? reject('has a numerator that is not a number, zero or more'),
    denominator: 100 ** (choice + 1),
  });
}

/** Lists, which a layer may not hold, become null. */
function toObject({ fields }: google.protobuf.Struct): object {
  return Object.fromEntries(
    Object.entries(fields).map(([key, { structValue, stringValue, numberValue, boolValue }]) => [
      key,
      structValue ? toObject(structValue) : (stringValue ?? numberValue ?? boolValue),
    ]),
  );
}

export type RuntimeValue =
  | string
  | number
  | boolean
  /** The denominator is 100, 10,000 or 1,000,000. */
  | { readonly numerator: number; readonly denominator: number };

/** One layer of runtime settings (RTDS). */
export interface RuntimeLayer {
  readonly name: string;
  /** The keys of nested objects are joined with dots. */
  readonly values: Readonly<Record<string, RuntimeValue | undefined>>;
}
