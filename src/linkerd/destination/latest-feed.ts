import type { MessageReader } from '../../wire/runtime';
import type { Controller } from '../controller';
import { type Api, decode, Feed } from './feed';

interface LatestOwner<M> {
  /** Throws if the message is unusable. Returns the settings in it that have no effect. */
  accept(message: M): readonly string[];
  changed(): void;
}

/** A stream on which each message replaces the last. */
export class LatestFeed<M> extends Feed {
  /** The last good message. */
  value: M | undefined;
  private bytes: Buffer | undefined;

  constructor(
    api: Api,
    name: string,
    controller: Controller,
    request: Uint8Array,
    private readonly codec: { decode(reader: MessageReader): M },
    private readonly owner: LatestOwner<M>,
  ) {
    super(api, name, controller, request);
  }

  protected take(bytes: Buffer): void {
    if (this.bytes?.equals(bytes)) return;
    const { message, unread } = decode(this.codec, bytes);
    const unsafe = unread.find(({ problem }) => problem);
    if (unsafe) throw new Error(`${unsafe.path} ${unsafe.problem}`);
    const skipped = this.owner.accept(message);
    this.value = message;
    this.bytes = bytes;
    this.version++;
    this.skip([...unread.map(({ path }) => path), ...skipped]);
  }

  protected changed(): void {
    this.owner.changed();
  }
}
