// Turns a resource's bytes into what a table holds, which for one that nothing uses is little more.
import { worthWarning } from '../../resources/listener/gateways';
import { kindOfPath, Validation, type ValidationContext } from '../../resources/validation';
import { throwIfShort } from '../../util/descriptors';
import { listSome, quote } from '../../util/text';
import { type Entry, Held } from './entry';
import type { Table } from './table';

/** It outlives the response that it was made for, and so keeps nothing of it. */
export class Decoder<T> {
  constructor(
    private readonly table: Table<T>,
    private readonly context: ValidationContext,
  ) {}

  /**
   * Whether the validation of a resource may wait for its first reader. It must be a first version,
   * so that there is no last good one which a NACK would have kept.
   */
  mayDefer(entry: Entry<T>): boolean {
    const isFirst = !entry.held && !entry.rejected;
    return Boolean(isFirst && this.context.defersUnused && this.isUnused(entry));
  }

  /** `bytes` is `body` as Latin-1. Throws if it is invalid. */
  validate(entry: Entry<T>, body: Buffer, bytes: string, isUpdate: boolean): Held<T> {
    const { type } = this.table;
    const { name } = entry;
    return this.checking(name, check => {
      if (isUpdate) check.held = entry;
      if (this.context.defersUnused) check.later = this.laterFor(name);
      const value = type.decode(body, check);
      throwIfShort();
      const isLetGo = !check.dependsOnProcess && this.isUnused(entry);
      const held = isLetGo ? new Held<T>(bytes, undefined, this) : new Held(bytes, value);
      held.skipped = check.skipped;
      held.staleAfterMs = type.staleAfter?.(value);
      return held;
    });
  }

  /** Gives the value of bytes that have been validated. */
  decodeAgain(bytes: string): T {
    return this.table.type.decode(Buffer.from(bytes, 'latin1'), new Validation(this.context));
  }

  private isUnused(entry: Entry<T>): boolean {
    return this.table.type.isMostlyUnused === true && !this.table.isRead(entry);
  }

  /** It is made apart from `validate`, whose scope holds a view of the whole response. */
  private laterFor(name: string): Validation['later'] {
    return read => this.checking(name, read);
  }

  private checking<V>(name: string, read: (check: Validation) => V): V {
    const { type, env } = this.table;
    const check = new Validation(this.context, name);
    const value = read(check);
    const news = worthWarning(check).filter(path =>
      env.log.isNew(`${type.label} ${kindOfPath(path)}`),
    );
    if (news.length > 0) {
      const settings = listSome(news, String);
      env.log.warn(`${type.label} ${quote(name)} has settings that are skipped: ${settings}`);
    }
    return value;
  }
}
