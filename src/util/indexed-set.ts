/**
 * A set for members that come and go with each request. A member records its own index, so it can
 * be in only one such set, and adding or deleting it needs none of a `Set`'s hashing.
 */
export class IndexedSet<T extends { index: number }> {
  private readonly members: T[] = [];

  get size(): number {
    return this.members.length;
  }

  /** A member's `index` is -1 while it is in no set. */
  add(member: T): void {
    if (member.index < 0) member.index = this.members.push(member) - 1;
  }

  delete(member: T): boolean {
    if (member.index < 0) return false;
    const last = this.members.pop() as T;
    if (last !== member) this.members[(last.index = member.index)] = last;
    member.index = -1;
    return true;
  }

  /** Gives a copy, so members may be deleted on the way through it. */
  values(): T[] {
    return this.members.slice();
  }
}
