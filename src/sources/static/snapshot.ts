import type { Delivered, ReportedError } from '../../resources/delivery';
import { canonicalName } from '../../resources/xdstp';
import { throwIfShort } from '../../util/descriptors';
import { readName } from '../../wire/scan';

type Item = Delivered | Error;

/** An error holds its stack, which is far larger than the three bytes that can cause one. */
const MAX_KEPT_FAULTS = 10_000;

/** Every resource that a local source has at one time. They are read once, when first needed. */
export class Snapshot {
  readonly items: Item[] = [];
  private readonly byName = new Map<string, Delivered[]>();
  private readonly unread: Iterator<Item>;
  private faults = 0;
  private furtherFault: Error | undefined;

  constructor(
    readonly version: string,
    resources: Iterable<Item>,
    readonly errors: readonly ReportedError[] = [],
  ) {
    this.unread = resources[Symbol.iterator]();
  }

  /** Pauses after each resource. Several readers may take turns. */
  *read(): Generator<void, void> {
    for (let next = this.unread.next(); !next.done; next = this.unread.next()) {
      if (next.value instanceof Error || next.value.invalid) throwIfShort();
      const item = this.lighten(next.value);
      this.items.push(item);
      if (!(item instanceof Error)) {
        for (const name of new Set([nameOf(item), ...item.aliases].map(canonicalName))) {
          const namesakes = this.byName.get(name);
          if (namesakes) namesakes.push(item);
          else this.byName.set(name, [item]);
        }
      }
      yield;
    }
  }

  /** Of any type, once `read` has finished. */
  named(name: string): readonly Delivered[] {
    return this.byName.get(name) ?? [];
  }

  private lighten(item: Item): Item {
    const isFaulty = item instanceof Error || item.invalid;
    if (!isFaulty || ++this.faults <= MAX_KEPT_FAULTS) return item;
    this.furtherFault ??= new Error(`it is one of over ${MAX_KEPT_FAULTS} faulty resources`);
    return item instanceof Error ? this.furtherFault : { ...item, invalid: this.furtherFault };
  }
}

/** Empty if the body is unreadable, which the store will report. */
export function nameOf({ name, body }: Pick<Delivered, 'name' | 'body'>): string {
  try {
    return name || (body ? readName(body.bytes) : '');
  } catch {
    return '';
  }
}
