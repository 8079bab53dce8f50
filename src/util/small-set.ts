/** A set that nearly always has one member, in a quarter of a `Set`'s memory while it does. */
export class SmallSet<T extends object> implements Iterable<T> {
  private only: T | undefined = undefined;
  /** Takes over for good when a second member comes. */
  private many: Set<T> | undefined = undefined;

  get size(): number {
    return this.many?.size ?? (this.only ? 1 : 0);
  }

  has(member: T): boolean {
    return this.many?.has(member) ?? this.only === member;
  }

  add(member: T): void {
    if (this.many) this.many.add(member);
    else if (!this.only || this.only === member) this.only = member;
    else {
      this.many = new Set([this.only, member]);
      this.only = undefined;
    }
  }

  delete(member: T): boolean {
    if (this.many) return this.many.delete(member);
    if (this.only !== member) return false;
    this.only = undefined;
    return true;
  }

  /** In the order of adding. A member that is added meanwhile may be missed. */
  [Symbol.iterator](): Iterator<T> {
    return (this.many ?? (this.only ? [this.only] : [])).values();
  }
}
