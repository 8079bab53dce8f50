import { type FSWatcher, statSync, watch } from 'node:fs';
import { basename, dirname } from 'node:path';
import { monotonicNow, systemClock, type Timer } from '../../util/clock';

/** An editor moves the old file away, and then writes the new one. */
const SETTLE_MS = 50;
/** A network mount, a link's distant target and a new directory raise no event, so we poll. */
const POLL_MS = 1000;

export interface Stamp {
  /** It changes when another file takes the path, whether by a move or through a link. */
  readonly identity: string;
  readonly content: string;
  /** It is false if the file was moved, or given another mode or owner, well after it was written. */
  readonly wasLastWritten: boolean;
}

export interface WatchOptions {
  /** It is watched in place of the file's own, and any move there calls for a reload. */
  readonly directory: string | undefined;
  /** How often the file is reloaded whatever its stamp. */
  readonly pollMs: number | undefined;
}

export function stampOf(path: string): Stamp {
  try {
    const { dev, ino, birthtimeNs, mtimeNs, ctimeNs, size } = statSync(path, { bigint: true });
    // An inode's number may be reused at once, so its time of birth counts too.
    return {
      identity: `${dev}:${ino}:${birthtimeNs}`,
      content: `${mtimeNs}:${size}`,
      wasLastWritten: ctimeNs === mtimeNs,
    };
  } catch (error) {
    return {
      identity: String((error as NodeJS.ErrnoException).code),
      content: '',
      wasLastWritten: false,
    };
  }
}

/**
 * Says when a path is worth another look, and never keeps the process alive. It watches a
 * directory, since a watch on the file would stay with the one that was replaced. Its timers pace
 * the file system, so they do not use the client's clock.
 */
export class PathWatcher {
  /** Whether the file itself was touched a moment ago, and may be half written. */
  touched = false;
  private watcher: FSWatcher | undefined;
  private watchedIdentity = '';
  private poll: Timer | undefined;
  private settle: Timer | undefined;
  private moved = false;
  private reloadedAt = monotonicNow();

  constructor(
    private readonly path: string,
    private readonly options: WatchOptions | undefined,
    /** `moved` is true after a move or poll that calls for a reload whatever the file's stamp. */
    private readonly look: (moved: boolean) => void,
  ) {
    this.arm();
  }

  close(): void {
    this.watcher?.close();
    this.poll?.cancel();
    this.settle?.cancel();
  }

  private arm(): void {
    const pollMs = this.options?.pollMs;
    this.poll = systemClock.after(Math.min(pollMs ?? POLL_MS, POLL_MS), () => {
      this.arm();
      if (monotonicNow() - this.reloadedAt >= (pollMs ?? Infinity)) this.moved = true;
      if (!this.settle) this.lookSoon();
    });
    const directory = this.options?.directory ?? dirname(this.path);
    const { identity } = stampOf(directory);
    if (this.watcher && identity === this.watchedIdentity) return;
    this.watcher?.close();
    this.watcher = undefined;
    this.watchedIdentity = identity;
    try {
      this.watcher = watch(directory, { persistent: false }, (event, name) =>
        this.heard(event, name),
      );
      this.watcher.on('error', () => (this.watchedIdentity = ''));
    } catch {
      // The directory is missing, or the system is out of watches. Polling goes on.
    }
  }

  private heard(event: string, name: string | null): void {
    const isOurs = name === basename(this.path);
    if (event === 'rename' && (isOurs || this.options?.directory !== undefined)) this.moved = true;
    if (event === 'change' && isOurs) this.touched = true;
    // Only a write puts the look off: a busy directory must not starve it.
    if (event === 'change' ? isOurs : !this.settle) this.lookSoon();
  }

  private lookSoon(): void {
    this.settle?.cancel();
    this.settle = systemClock.after(SETTLE_MS, () => {
      const { moved } = this;
      this.settle = undefined;
      this.moved = false;
      if (moved) this.reloadedAt = monotonicNow();
      this.look(moved);
      this.touched = false;
    });
  }
}
