import type { Timer } from './clock';

export class Deadline implements Timer {
  /** Its place in the heap, or -1 once it has left. */
  index = -1;

  constructor(
    private readonly heap: DeadlineHeap,
    readonly at: number,
    readonly order: number,
    readonly callback: () => void,
  ) {}

  cancel(): void {
    this.heap.remove(this);
  }

  precedes(other: Deadline): boolean {
    return this.at === other.at ? this.order < other.order : this.at < other.at;
  }
}

/** Callbacks by due time, then by insertion. Adding and cancelling are O(log n). */
export class DeadlineHeap {
  private readonly items: Deadline[] = [];
  private added = 0;

  /** `onEmpty` runs whenever the last deadline leaves. */
  constructor(private readonly onEmpty?: () => void) {}

  get size(): number {
    return this.items.length;
  }

  get first(): Deadline | undefined {
    return this.items[0];
  }

  add(at: number, callback: () => void): Deadline {
    const deadline = new Deadline(this, at, this.added++, callback);
    this.settle(deadline, this.items.push(deadline) - 1);
    return deadline;
  }

  remove(deadline: Deadline): void {
    const { index } = deadline;
    if (index < 0) return;
    deadline.index = -1;
    const last = this.items.pop();
    if (last && last !== deadline) this.settle(last, index);
    if (this.items.length === 0) this.onEmpty?.();
  }

  /** Moves `item` up or down from the hole at `start` to where it belongs. */
  private settle(item: Deadline, start: number): void {
    const { items } = this;
    let hole = start;
    const fillWith = (other: Deadline): void => {
      items[hole] = other;
      [hole, other.index] = [other.index, hole];
    };
    for (let up = items[(hole - 1) >> 1]; up && item.precedes(up); up = items[(hole - 1) >> 1]) {
      fillWith(up);
    }
    for (;;) {
      const left = items[2 * hole + 1];
      const right = items[2 * hole + 2];
      const child = left && right?.precedes(left) ? right : left;
      if (!child?.precedes(item)) break;
      fillWith(child);
    }
    items[hole] = item;
    item.index = hole;
  }
}
