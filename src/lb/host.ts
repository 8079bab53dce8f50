import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { Clock, Timer } from '../util/clock';
import { messageOf, XdsError } from '../util/errors';
import type { Verdict } from './services';
import type { Connection, ConnectionListener, ConnectionState, Transport } from './transport';

export const EJECTED = 'ejected by outlier detection';

/** What the hosts of one cluster share. */
export interface HostOwner<C extends Connection> {
  readonly cluster: Cluster;
  readonly transport: Transport<C>;
  readonly clock: Clock;
}

export interface HostObserver<C extends Connection> {
  hostChanged(host: Host<C>, previous: ConnectionState): void;
}

/** What active health checks say of a host. */
export interface HostCheck {
  /** This is unset until their first result. */
  readonly verdict: Verdict | undefined;
  /** Why they fail, while they do. */
  readonly failure: string | undefined;
  /** Whether the first result is awaited. Until then the host gets no request. */
  readonly pending: boolean;
}

/** One endpoint and its connection. It lasts while its address is listed with the same TLS. */
export class Host<C extends Connection = Connection> implements ConnectionListener {
  /**
   * Its connection's state, except that it is `failed` while it is ejected, and `connecting` until
   * its first health check.
   */
  state: ConnectionState = 'idle';
  /** Whether a session is tied to it, so that its connection outlasts its priority's use. */
  pinned = false;
  ejected = false;
  /** The reason for its ejection, if that was not outlier detection's own. */
  ejection: string | undefined;
  activeCalls = 0;
  /** How many requests it has been given. */
  requests = 0;
  check: HostCheck | undefined;
  connection: C | undefined;
  observer: HostObserver<C> | undefined;
  private connectionState: ConnectionState = 'idle';
  private connectionFailure: string | XdsError = '';
  private timeout: Timer | undefined;

  constructor(
    public endpoint: Endpoint,
    public locality: Locality,
    private readonly owner: HostOwner<C>,
  ) {}

  get address(): string {
    return this.endpoint.address;
  }

  get cluster(): Cluster {
    return this.owner.cluster;
  }

  get weight(): number {
    return this.endpoint.weight;
  }

  get failingChecks(): boolean {
    return this.check?.failure !== undefined;
  }

  /** Why it last failed. */
  get failure(): string | XdsError {
    if (this.ejected) return this.ejection ?? EJECTED;
    const failure = this.connectionState === 'failed' ? undefined : this.check?.failure;
    return failure === undefined ? this.connectionFailure : `health check failed: ${failure}`;
  }

  /** An ejected host keeps its connection, but is not picked. */
  setEjected(ejected: boolean, why?: string): void {
    this.ejected = ejected;
    this.ejection = why;
    this.publish();
  }

  /** Starts connecting, if it is idle. */
  connect(): void {
    if (this.connectionState !== 'idle') return;
    this.become('connecting');
    if (this.connection) this.connection.connect();
    else pace(this);
  }

  /** `pace` calls this, perhaps after we have stopped wanting a connection. */
  open(): void {
    if (this.connectionState !== 'connecting' || this.connection) return;
    this.timeout = this.startTimeout();
    const { transport, cluster } = this.owner;
    try {
      this.connection = transport.open(this.endpoint, cluster, this, this.locality);
      this.connection.connect();
    } catch (error) {
      this.report('failed', error instanceof XdsError ? error : messageOf(error));
    }
  }

  disconnect(): void {
    this.connection?.close();
    this.connection = undefined;
    this.become('idle');
  }

  report(state: ConnectionState, reason: string | XdsError = ''): void {
    if (state === 'failed') this.connectionFailure = reason;
    // Otherwise calls would queue behind every attempt to reach an endpoint that is down.
    if (this.connectionState !== 'failed' || state === 'ready' || state === 'failed')
      this.become(state);
    else if (state === 'idle') this.connection?.connect();
  }

  private become(state: ConnectionState): void {
    if (state === this.connectionState && state !== 'failed') return;
    this.connectionState = state;
    this.timeout?.cancel();
    // Waiting in `pace` does not count: a host that failed there would never be opened.
    this.timeout = state === 'connecting' && this.connection ? this.startTimeout() : undefined;
    this.publish();
  }

  /** Brings `state` up to date, and tells its observer. */
  publish(): void {
    const previous = this.state;
    const isHeld = this.check?.pending && this.connectionState === 'ready';
    this.state = this.ejected ? 'failed' : isHeld ? 'connecting' : this.connectionState;
    this.observer?.hostChanged(this, previous);
  }

  /** Requests stop waiting for the connection, although a channel lets the attempt run on a while. */
  private startTimeout(): Timer {
    const ms = this.owner.cluster.connectTimeoutMs;
    return this.owner.clock.after(ms, () =>
      this.report('failed', this.connection?.obstacle ?? `no answer in ${ms / 1000} s`),
    );
  }
}

/** Opening a connection costs about 0.1 ms, so a large cluster's are spread over several turns. */
const PER_TURN = 64;

let waiting: Host[] = [];
let done = 0;
let budget = PER_TURN;

/** Opens a host now if this turn of the event loop has room for it, or else in a later turn. */
function pace(host: Host): void {
  if (budget === PER_TURN) setImmediate(nextTurn);
  if (budget-- > 0) host.open();
  else waiting.push(host);
}

function nextTurn(): void {
  const batch = waiting.slice(done, (done += PER_TURN));
  if (done >= waiting.length) [waiting, done] = [[], 0];
  budget = PER_TURN - batch.length;
  if (batch.length > 0) setImmediate(nextTurn);
  for (const host of batch) host.open();
}
