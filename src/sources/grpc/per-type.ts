import type { Feed, Inbox, Source } from '../../resources/delivery';
import type { Rules } from '../../resources/profile';
import type { ServerChannel, Stream, StreamHandler, XdsChannel } from '../../rpc/server-channel';
import type { ServerConfig } from '../../rpc/server-config';
import type { Environment } from '../../util/environment';
import type { Node } from '../../wire/requests';
import { pathOf } from '../services';
import { DiscoveryStream } from './discovery-stream';

/** The channel may be shared with sources whose `apiType` differs from that of `config`. */
export interface Candidate {
  readonly config: ServerConfig;
  readonly channel: ServerChannel;
}
type Candidates = readonly [Candidate, ...Candidate[]];

/** One stream's place in a list of servers. It stays with a server for as long as that works. */
export class Rotation implements XdsChannel {
  private current: Candidate;
  private failures = 0;

  constructor(private readonly candidates: Candidates) {
    this.current = candidates[0];
  }

  get config(): ServerConfig {
    return this.current.config;
  }

  open(method: string, handler: StreamHandler): Stream {
    return this.current.channel.open(method, handler);
  }

  disconnect(): void {
    this.current.channel.disconnect();
  }

  rotate(hadWorked: boolean): boolean {
    const { candidates } = this;
    if (candidates.length > 1) this.disconnect();
    this.current = candidates[candidates.indexOf(this.current) + 1] ?? candidates[0];
    this.failures = hadWorked ? 1 : this.failures + 1;
    return this.failures % candidates.length !== 0;
  }
}

/** A stream to each resource type's own service, in either variant of the protocol. */
export class PerTypeSource implements Source {
  private readonly streams = new Map<string, { stream: DiscoveryStream; link: Rotation }>();

  constructor(
    readonly description: string,
    private readonly candidates: Candidates,
    private readonly node: Node,
    private readonly rules: Rules,
    private readonly env: Environment,
  ) {}

  attach(inbox: Inbox): Feed {
    const link = new Rotation(this.candidates);
    const method = pathOf(inbox.typeUrl, link.config.apiType);
    if (!method) throw new TypeError(`${inbox.typeUrl} has no service of its own`);
    const stream = new DiscoveryStream(link, this.node, this.rules, this.env, method);
    this.streams.set(inbox.typeUrl, { stream, link });
    return stream.attach(inbox);
  }

  /** Returns the channel to whichever server is sending that type. */
  linkFor(typeUrl: string): XdsChannel | undefined {
    return this.streams.get(typeUrl)?.link;
  }

  close(): void {
    for (const { stream } of this.streams.values()) stream.close();
    for (const { channel } of this.candidates) channel.disconnect();
  }
}
