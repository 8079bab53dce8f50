import type { Source } from '../../resources/delivery';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';

/**
 * A Delta server with no news says nothing, so a stream that lasts this long also counts as good.
 */
const STABLE_MS = 30_000;

/**
 * Whether a store's source works, over all its tables and however often it is retried (gRFC A78).
 */
export class Standing {
  /** Unset until the source has been tried. */
  works: boolean | undefined;
  /** The server has accepted a stream and then failed it, so connecting proves nothing. */
  private mustAnswer = false;
  private probation: Timer | undefined;

  constructor(
    private readonly source: Source,
    /** What the bootstrap holds has no connection to speak of. */
    private readonly isStatic: boolean,
    private readonly store: { readonly error: XdsError | undefined },
    private readonly env: Environment,
  ) {}

  /** What events and metrics call the source. */
  get server(): string {
    return this.source.uri ?? this.source.description;
  }

  connected(): void {
    if (!this.mustAnswer) this.answered();
    else this.probation ??= this.env.clock.after(STABLE_MS, () => this.answered());
  }

  answered(): void {
    this.endProbation();
    if (this.works || this.isStatic || this.store.error) return;
    this.works = true;
    this.mustAnswer = false;
    this.env.reporter?.connection(this.server, undefined);
  }

  /** Without an error, the stream ended normally. */
  disconnected(error: XdsError | undefined): void {
    this.endProbation();
    if (!error || this.isStatic) return;
    this.mustAnswer = error.code === 'STREAM_FAILED' || error.code === 'UNSUPPORTED_VERSION';
    if (this.works === false) return;
    this.works = false;
    this.env.reporter?.connection(this.server, error);
  }

  private endProbation(): void {
    this.probation?.cancel();
    this.probation = undefined;
  }
}
