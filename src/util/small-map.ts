/** What can be read of a `Map` or a `SmallMap`. */
export interface Lookup<K, V> extends Iterable<[K, V]> {
  readonly size: number;
  get(key: K): V | undefined;
  has(key: K): boolean;
  keys(): Iterable<K>;
  values(): Iterable<V>;
}

/**
 * A map that nearly always has one entry, in a quarter of a `Map`'s memory while it does. It
 * iterates in the order of adding, but may miss an entry that is added meanwhile.
 */
export class SmallMap<K extends object | string, V extends object> implements Lookup<K, V> {
  private key: K | undefined = undefined;
  private value: V | undefined = undefined;
  /** Takes over for good when a second key comes. */
  private many: Map<K, V> | undefined = undefined;

  get size(): number {
    return this.many?.size ?? (this.value ? 1 : 0);
  }

  get(key: K): V | undefined {
    return this.key === key ? this.value : this.many?.get(key);
  }

  has(key: K): boolean {
    return this.get(key) !== undefined;
  }

  set(key: K, value: V): void {
    if (this.value && this.key !== key) {
      this.many = new Map(this);
      this.key = this.value = undefined;
    }
    if (this.many) {
      this.many.set(key, value);
    } else {
      this.key = key;
      this.value = value;
    }
  }

  delete(key: K): void {
    if (this.key === key) this.key = this.value = undefined;
    else this.many?.delete(key);
  }

  keys(): Iterable<K> {
    return this.many?.keys() ?? (this.key === undefined ? [] : [this.key]);
  }

  values(): Iterable<V> {
    return this.many?.values() ?? (this.value ? [this.value] : []);
  }

  [Symbol.iterator](): Iterator<[K, V]> {
    const { key, value, many } = this;
    if (many) return many.entries();
    const entries: [K, V][] = key !== undefined && value ? [[key, value]] : [];
    return entries.values();
  }
}
