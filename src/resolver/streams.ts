// grpc-js shows an attempt's final headers, its stream and its status in one place alone: the
// internal `createCall` of the subchannel that the picker gave it.
import type { experimental, StatusObject } from '@grpc/grpc-js';
import type { GrpcConnection } from './connection';

type Subchannel = experimental.SubchannelInterface;
type RealSubchannel = ReturnType<Subchannel['getRealSubchannel']>;

/** Must not throw, since grpc-js would then try the attempt again without end. */
export type OpenStream = RealSubchannel['createCall'];
export type Stream = ReturnType<OpenStream>;
export type StreamListener = Parameters<OpenStream>[3];
export type StreamStatus = Parameters<StreamListener['onReceiveStatus']>[0];

export function streamsOf(subchannel: Subchannel): OpenStream {
  const real = subchannel.getRealSubchannel();
  return (...call) => real.createCall(...call);
}

/** A subchannel whose streams are opened by `createCall`, with what grpc-js asks of a picked one. */
export function withStreams(subchannel: Subchannel, createCall: OpenStream): Subchannel {
  return new PickedSubchannel(subchannel, createCall) as unknown as Subchannel;
}

class PickedSubchannel {
  constructor(
    private readonly inner: Subchannel,
    readonly createCall: OpenStream,
  ) {}

  getRealSubchannel(): this {
    return this;
  }

  getCallCredentials(): ReturnType<Subchannel['getCallCredentials']> {
    return this.inner.getCallCredentials();
  }

  getConnectivityState(): ReturnType<Subchannel['getConnectivityState']> {
    return this.inner.getConnectivityState();
  }

  getChannelzRef(): ReturnType<Subchannel['getChannelzRef']> {
    return this.inner.getChannelzRef();
  }

  getAddress(): string {
    return this.inner.getAddress();
  }
}

/** What the subchannel's private transport knows of its connection. */
export interface Transport {
  readonly userAgent: string;
  getAuthContext(): { readonly transportSecurityType?: string };
}

export function transportOf(subchannel: Subchannel): Transport | undefined {
  return (subchannel.getRealSubchannel() as unknown as { transport?: Transport }).transport;
}

export function isSecure({ subchannel }: GrpcConnection): boolean {
  return Boolean(subchannel && transportOf(subchannel)?.getAuthContext().transportSecurityType);
}

/** Whether the channel's own credentials secure it, which vouch for the channel's authority alone. */
export function isSecuredByChannel(connection: GrpcConnection): boolean {
  return !connection.hasMeshTls && isSecure(connection);
}

/** Only a response that is all trailers has a content type in them. A local failure has none. */
export function isTrailersOnly({ metadata }: StatusObject): boolean {
  return metadata.get('content-type').length > 0;
}
