import type { Delivered, Feed, Inbox, Source } from '../../resources/delivery';
import { isSameType } from '../../resources/type-url';
import { canonicalName } from '../../resources/xdstp';
import type { Environment } from '../../util/environment';
import { asBuffer } from '../../wire/scalars';
import { Snapshot } from './snapshot';
import { type Holder, SnapshotFeed } from './snapshot-feed';

const VERSION = 'static';

/** The resources that are written in the bootstrap itself. They never change. */
export class StaticSource implements Source, Holder {
  readonly description = "the bootstrap's static_resources";
  closed = false;
  private readonly snapshot: Snapshot;

  constructor(
    resources: readonly { readonly typeUrl: string; readonly bytes: Uint8Array }[],
    private readonly env: Pick<Environment, 'log'>,
  ) {
    const delivered = resources.map(({ typeUrl, bytes }) => {
      const body = { typeUrl, bytes: asBuffer(bytes) };
      return { name: '', aliases: [], version: VERSION, ttlMs: undefined, body };
    });
    this.snapshot = new Snapshot(VERSION, delivered);
    // `has` must answer at once.
    Array.from(this.snapshot.read());
  }

  has(typeUrl: string, name: string): boolean {
    return this.snapshot.named(canonicalName(name)).some(item => this.concerns(item, typeUrl));
  }

  attach(inbox: Inbox): Feed {
    return new SnapshotFeed(inbox, this, this.env.log);
  }

  current(): { snapshot: Snapshot } {
    return { snapshot: this.snapshot };
  }

  concerns({ body }: Delivered, typeUrl: string): boolean {
    return body !== undefined && isSameType(body.typeUrl, typeUrl);
  }

  close(): void {
    this.closed = true;
  }
}
