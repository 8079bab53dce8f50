import { createHash } from 'node:crypto';
import { resolve } from 'node:path';
import type { Delivered, Feed, Inbox, Source } from '../../resources/delivery';
import type { Transport } from '../../resources/model/config-source';
import { isSameType } from '../../resources/type-url';
import { DocumentError } from '../../util/document';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { readRegularFile } from '../../util/text-file';
import { typeOf } from '../../wire/json';
import { readDiscoveryJson } from '../json-response';
import type { Response } from '../responses';
import { Snapshot } from '../static/snapshot';
import { type Holder, SnapshotFeed } from '../static/snapshot-feed';
import { isBinary, MAX_FILE_BYTES, parseBinary, parseText, requireResources } from './format';
import { PathWatcher, type Stamp, stampOf } from './path-watcher';

/**
 * The resources in a file. As in Envoy, it is read again when it is replaced, and not when it is
 * written in place: half of a YAML list is a valid list, and would delete the other half.
 */
export class FileSource implements Source, Holder {
  readonly description: string;
  closed = false;
  private readonly path: string;
  private readonly watchedDirectory: string | undefined;
  private readonly feeds: SnapshotFeed[] = [];
  private watcher: PathWatcher | undefined;
  private stamp: Stamp | undefined;
  private digest = '';
  private snapshot: Snapshot | undefined;
  private error: XdsError | undefined;

  constructor(
    { path, watchedDirectory }: Omit<Extract<Transport, { kind: 'file' }>, 'kind'>,
    private readonly env: Pick<Environment, 'log'>,
    private readonly maxBytes = MAX_FILE_BYTES,
  ) {
    this.path = resolve(path);
    this.watchedDirectory = watchedDirectory ? resolve(watchedDirectory) : undefined;
    this.description = `the file ${quote(this.path)}`;
  }

  attach(inbox: Inbox): Feed {
    const feed = new SnapshotFeed(inbox, this, this.env.log);
    this.feeds.push(feed);
    return feed;
  }

  current(): { snapshot?: Snapshot; error?: XdsError } {
    this.watcher ??= new PathWatcher(this.path, this.watchedDirectory, moved => this.look(moved));
    // A ConfigMap swaps several files at once, and one may name what is new in another.
    if (!this.watcher.writing) this.look(false);
    return { snapshot: this.snapshot, error: this.error };
  }

  /** One file may serve several types. A type that we do not know may be a misspelling of any. */
  concerns({ body }: Delivered, typeUrl: string): boolean {
    return !body || isSameType(body.typeUrl, typeUrl) || !typeOf(body.typeUrl);
  }

  objection({ items }: Snapshot, typeUrl: string): XdsError | undefined {
    const [first] = items;
    if (!first || first instanceof Error) return undefined;
    if (items.some(item => item instanceof Error || this.concerns(item, typeUrl))) return undefined;
    return this.fail(
      `has no resource of type ${quote(typeUrl)}; its first is a ${quote(first.body?.typeUrl ?? '')}`,
    );
  }

  close(): void {
    this.closed = true;
    this.watcher?.close();
  }

  private look(moved: boolean): void {
    const before = this.stamp;
    const now = (this.stamp = stampOf(this.path));
    const isWritten = now.content !== before?.content;
    // Some faults, such as a lack of descriptors or of permission, pass without a trace on the
    // file.
    const mayHavePassed = this.error?.cause !== undefined;
    if (moved || now.identity !== before?.identity || mayHavePassed || (isWritten && this.error)) {
      this.load();
    } else if (isWritten) {
      this.env.log.warn(
        `${this.description} was written in place, so it may be incomplete and is not read; ` +
          'write a new file and move it onto this path. The last good version is still in use',
      );
    }
  }

  private load(): void {
    const { snapshot, error } = this;
    try {
      const bytes = readRegularFile(this.path, this.maxBytes);
      const digest = createHash('sha256').update(bytes).digest('hex').slice(0, 16);
      if (digest !== this.digest) {
        const { version, resources, errors } = this.parse(bytes);
        this.snapshot = new Snapshot(version || digest, resources, errors);
        this.digest = digest;
      }
      this.error = undefined;
    } catch (fault) {
      const next =
        fault instanceof DocumentError
          ? this.fail(fault.message, fault.cause)
          : this.fail(`cannot be used: ${messageOf(fault)}`);
      if (next.message !== error?.message) this.error = next;
    }
    if (error && error !== this.error) this.env.log.forget(error.message);
    if (snapshot === this.snapshot && error === this.error) return;
    for (const feed of this.feeds) feed.wake();
  }

  private parse(bytes: Buffer): Response {
    if (isBinary(this.path)) return parseBinary(bytes);
    const document = parseText(this.path, bytes);
    requireResources(document);
    return readDiscoveryJson(document, this.env.log);
  }

  private fail(problem: string, cause?: unknown): XdsError {
    const error = new XdsError('FILE_UNUSABLE', `${this.description} ${problem}`, { cause });
    const outcome = this.digest ? '; any last good version is still in use' : '';
    this.env.log.warn(error.message + outcome, error.message);
    return error;
  }
}
