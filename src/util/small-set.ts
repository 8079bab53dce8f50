/** A set that nearly always has one or two members, and then takes a quarter of a `Set`'s memory. */
export class SmallSet<T extends object> implements Iterable<T> {
  private first: T | undefined = undefined;
  private second: T | undefined = undefined;
  /** Takes over for good when a third member comes. */
  private many: Set<T> | undefined = undefined;

  get size(): number {
    return this.many?.size ?? (this.second ? 2 : this.first ? 1 : 0);
  }

  has(member: T): boolean {
    return this.many?.has(member) ?? (this.first === member || this.second === member);
  }

  add(member: T): void {
    if (this.many) this.many.add(member);
    else if (this.has(member)) return;
    else if (!this.first) this.first = member;
    else if (!this.second) this.second = member;
    else {
      this.many = new Set([this.first, this.second, member]);
      this.first = this.second = undefined;
    }
  }

  delete(member: T): boolean {
    if (this.many) return this.many.delete(member);
    if (!this.has(member)) return false;
    if (this.first === member) this.first = this.second;
    this.second = undefined;
    return true;
  }

  /** In the order of adding. A member that is added meanwhile may be missed. */
  [Symbol.iterator](): Iterator<T> {
    const { first, second, many } = this;
    if (many) return many.values();
    return first && second ? this.both(first, second) : (first ? [first] : []).values();
  }

  private *both(first: T, second: T): Iterator<T> {
    yield first;
    if (this.has(second)) yield second;
  }
}
