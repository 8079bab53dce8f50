import type { NodeIdentity } from '../rpc/server-config';
import { isObject } from '../util/collections';
import { DocumentError } from '../util/document';
import { fold, quote } from '../util/text';

/** Each level is three nested messages on the wire, and protobuf parsers stop at 100. */
const MAX_METADATA_DEPTH = 30;

/** A bootstrap is unusable. `problem` begins with the path of the field at fault. */
export class UnusableField extends DocumentError {
  constructor(readonly problem: string) {
    super(`cannot be used: ${problem}`);
  }
}

/** A place in the bootstrap. It may be unset, and its errors name its path but not its value. */
export class Field {
  private keysByFold: Map<string, string[]> | undefined;

  constructor(
    readonly value: unknown,
    readonly path = '',
  ) {}

  /** As in protobuf's JSON, null means unset. */
  get isSet(): boolean {
    return this.value !== undefined && this.value !== null;
  }

  /** A member, whether it is spelt in snake_case, camelCase or capitals. */
  get(name: string): Field {
    const object = this.object();
    if (!this.keysByFold) {
      this.keysByFold = new Map();
      for (const key of Object.keys(object)) {
        if (object[key] === undefined) continue;
        const folded = fold(key);
        this.keysByFold.set(folded, [this.keysByFold.get(folded)?.[0] ?? [], key].flat());
      }
    }
    const [key, other] = this.keysByFold.get(fold(name)) ?? [];
    const path = this.path ? `${this.path}.${name}` : name;
    if (key === undefined) return new Field(undefined, path);
    const field = new Field(object[key], path);
    if (other !== undefined) throw field.error(`is set twice: ${quote(key)} and ${quote(other)}`);
    return field;
  }

  object(): Record<string, unknown> {
    if (!this.isSet) return {};
    if (!isObject(this.value)) throw this.error('must be an object');
    return this.value;
  }

  /** Reads each value of an object whose keys the user chooses. It is unset if the object is. */
  map<T>(read: (entry: Field, key: string, index: number) => T): Map<string, T> | undefined {
    if (!this.isSet) return undefined;
    const entries = Object.entries(this.object()).map(([key, value], index) => {
      const entry = new Field(value, `${this.path}[${quote(key)}]`);
      return [key, read(entry, key, index)] as const;
    });
    return new Map(entries);
  }

  list(): Field[] {
    if (!this.isSet) return [];
    if (!Array.isArray(this.value)) throw this.error('must be a list');
    return Array.from(this.value, (item, index) => new Field(item, `${this.path}[${index}]`));
  }

  /** It is empty if unset. A number is refused, because `007` and `1.10` have already lost digits. */
  string(): string {
    if (!this.isSet) return '';
    if (typeof this.value === 'string') return this.value;
    throw this.error(
      `must be a string${typeof this.value === 'object' ? '' : '; put it in quotes'}`,
    );
  }

  requiredString(): string {
    const text = this.string();
    if (!text) throw this.error('is required');
    return text;
  }

  error(problem: string): DocumentError {
    return new UnusableField(`${this.path} ${problem}`);
  }
}

/** Returns a copy, so that later changes to a caller's object have no effect. */
export function readJsonObject(field: Field): Record<string, unknown> {
  const copyObject = (object: object, depth: number, topKey?: string): Record<string, unknown> =>
    Object.fromEntries(
      Object.entries(object)
        .filter(([, value]) => value !== undefined)
        .map(([key, value]) => [key, copy(value, depth + 1, topKey ?? key)]),
    );
  const copy = (value: unknown, depth: number, topKey: string): unknown => {
    if (value === null || typeof value === 'string' || typeof value === 'boolean') return value;
    if (Number.isFinite(value)) return value;
    if (!/^\[object (Object|Array)]$/.test(Object.prototype.toString.call(value))) {
      throw field.error(`has a value under ${quote(topKey)} that JSON cannot hold`);
    }
    if (depth >= MAX_METADATA_DEPTH) {
      throw field.error(`is nested deeper than the limit of ${MAX_METADATA_DEPTH}`);
    }
    return Array.isArray(value)
      ? Array.from(value, item => copy(item, depth + 1, topKey))
      : copyObject(value as object, depth, topKey);
  };
  return copyObject(field.object(), 0);
}

export function readNode(node: Field): NodeIdentity {
  const locality = node.get('locality');
  const metadata = node.get('metadata');
  return {
    id: node.get('id').string(),
    cluster: node.get('cluster').string(),
    ...(locality.isSet && {
      locality: {
        region: locality.get('region').string(),
        zone: locality.get('zone').string(),
        subZone: locality.get('sub_zone').string(),
      },
    }),
    ...(metadata.isSet && { metadata: readJsonObject(metadata) }),
  };
}
