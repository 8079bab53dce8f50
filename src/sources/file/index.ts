import { createHash } from 'node:crypto';
import { resolve } from 'node:path';
import type { Delivered, Feed, Inbox, Source } from '../../resources/delivery';
import type { Transport } from '../../resources/model/config-source';
import { isSameType } from '../../resources/type-url';
import { monotonicNow } from '../../util/clock';
import { isShortage } from '../../util/descriptors';
import { DocumentError } from '../../util/document';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { decodeText, readRegularFile } from '../../util/text-file';
import { typeOf } from '../../wire/json';
import { readDiscoveryJson } from '../json-response';
import type { Response } from '../responses';
import { Snapshot, SnapshotFeed, type SnapshotSource } from '../snapshot';
import {
  endingOf,
  isBinary,
  keepsEnding,
  marksItsEnd,
  MAX_FILE_BYTES,
  parseBinary,
  parseText,
  requireResources,
} from './format';
import { PathWatcher, type Stamp, stampOf, type WatchOptions } from './path-watcher';

/** How long a file that does not mark its end is left alone after a write, in case more follows. */
const REST_MS = 2000;

/** The resources in a file, which is read again when it is replaced or has been written whole. */
export class FileSource implements Source, SnapshotSource {
  readonly description: string;
  closed = false;
  private readonly path: string;
  private readonly options: WatchOptions;
  private readonly feeds: SnapshotFeed[] = [];
  private watcher: PathWatcher | undefined;
  private stamp: Stamp | undefined;
  /** When it was last seen to change, if that was by a write and not by a move. */
  private writtenAt: number | undefined;
  /** Whether it is to be read again, having been written too recently to be judged. */
  private isResting = false;
  private ending: unknown;
  private digest = '';
  private snapshot: Snapshot | undefined;
  private error: XdsError | undefined;

  constructor(
    { path, watchedDirectory, pollMs }: Omit<Extract<Transport, { kind: 'file' }>, 'kind'>,
    private readonly env: Pick<Environment, 'log'>,
    private readonly maxBytes = MAX_FILE_BYTES,
  ) {
    this.path = resolve(path);
    this.options = { directory: watchedDirectory && resolve(watchedDirectory), pollMs };
    this.description = `the file ${quote(this.path)}`;
  }

  attach(inbox: Inbox): Feed {
    const feed = new SnapshotFeed(inbox, this, this.env.log);
    this.feeds.push(feed);
    return feed;
  }

  current(): { snapshot?: Snapshot; error?: XdsError } {
    this.watcher ??= new PathWatcher(this.path, this.options, moved => this.look(moved));
    // A ConfigMap swaps several files at once, and one may name what is new in another.
    if (!this.watcher.touched) this.look(false);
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

  discard(): void {
    this.digest = '';
    this.snapshot = this.stamp = undefined;
  }

  close(): void {
    this.closed = true;
    this.watcher?.close();
  }

  private look(moved: boolean): void {
    const before = this.stamp;
    const now = (this.stamp = stampOf(this.path));
    const isReplaced = now.identity !== before?.identity;
    const touched = this.watcher?.touched;
    // Two writes in quick succession may leave the same stamp.
    const isChanged = isReplaced || now.content !== before.content || touched;
    if (isChanged) {
      // A new file may have been made at the path, and filled there.
      const isInPlace = !isReplaced || (touched && now.wasLastWritten);
      this.writtenAt = isInPlace ? monotonicNow() : undefined;
    }
    // Some faults, such as a lack of descriptors or of permission, pass without a trace on the
    // file.
    const mayHavePassed = this.error?.cause !== undefined;
    if (moved || isChanged || mayHavePassed || this.isResting) this.load();
  }

  private load(): void {
    const { snapshot, error, writtenAt } = this;
    this.isResting = writtenAt !== undefined && monotonicNow() - writtenAt < REST_MS;
    try {
      const bytes = readRegularFile(this.path, this.maxBytes);
      const digest = createHash('sha256').update(bytes).digest('hex').slice(0, 16);
      if (digest !== this.digest) {
        const { version, resources, errors } = this.parse(bytes);
        this.snapshot = new Snapshot(version || digest, resources, errors);
        this.digest = digest;
      }
      this.error = undefined;
      this.isResting = false;
    } catch (fault) {
      // Its writer may not have finished.
      if (this.isResting) return;
      const next =
        fault instanceof DocumentError
          ? this.fail(fault.message, fault.cause)
          : this.fail(`cannot be used: ${messageOf(fault)}`, isShortage(fault) ? fault : undefined);
      if (next.message !== error?.message) this.error = next;
    }
    if (error && error !== this.error) this.env.log.forget(error.message);
    if (snapshot === this.snapshot && error === this.error) return;
    for (const feed of this.feeds) feed.wake();
  }

  private parse(bytes: Buffer): Response {
    if (isBinary(this.path)) {
      const response = parseBinary(bytes);
      // Encoders write the type after the resources.
      this.requireWhole(response.typeUrl !== '', 'has no `type_url`; set one');
      return response;
    }
    const document = parseText(this.path, bytes);
    requireResources(document);
    const text = this.writtenAt === undefined ? undefined : decodeText(bytes);
    if (text !== undefined && !marksItsEnd(text)) {
      const isIntact = text.endsWith('\n') && keepsEnding(this.ending ?? {}, document);
      this.requireWhole(
        isIntact && !this.isResting,
        'lacks its last line break, or what came last in it before; end it with a line `...`',
      );
    }
    const response = readDiscoveryJson(document, this.env.log);
    this.ending = endingOf(document);
    return response;
  }

  private requireWhole(isWhole: boolean, otherwise: string): void {
    if (isWhole || this.writtenAt === undefined) return;
    throw new DocumentError(
      `was written in place and may be cut short: it ${otherwise}, or move a new file onto this path`,
    );
  }

  private fail(problem: string, cause?: unknown): XdsError {
    const error = new XdsError('FILE_UNUSABLE', `${this.description} ${problem}`, { cause });
    const outcome = this.digest ? '; any last good version is still in use' : '';
    this.env.log.warn(error.message + outcome, error.message);
    return error;
  }
}
