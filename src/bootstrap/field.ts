import { DocumentError } from '../util/document';
import { isObject } from '../util/objects';
import { fold, quote } from '../util/text';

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

  list(): Field[] {
    if (!this.isSet) return [];
    if (!Array.isArray(this.value)) throw this.error('must be a list');
    return Array.from(this.value, (item, index) => new Field(item, `${this.path}[${index}]`));
  }

  /** Empty when unset. A number is refused, because `007` and `1.10` have already lost digits. */
  string(): string {
    if (!this.isSet) return '';
    if (typeof this.value === 'string') return this.value;
    throw this.error(
      `must be a string${typeof this.value === 'object' ? '' : '; put it in quotes'}`,
    );
  }

  error(problem: string): DocumentError {
    return new DocumentError(`cannot be used: ${this.path} ${problem}`);
  }
}
