import type { experimental } from '@grpc/grpc-js';

type Subchannel = experimental.SubchannelInterface;
type RealSubchannel = ReturnType<Subchannel['getRealSubchannel']>;

/**
 * A subchannel whose calls carry `authority`, unless the caller chose one (gRFC A81). grpc-js fixes
 * the authority before the pick, so the only place left to change it is where the stream is made.
 */
export function withAuthority(
  subchannel: Subchannel,
  channelDefault: string,
  authority: string,
): Subchannel {
  const real = subchannel.getRealSubchannel();
  const createCall: RealSubchannel['createCall'] = (metadata, host, ...rest) =>
    real.createCall(metadata, host === channelDefault ? authority : host, ...rest);
  const view = Object.create(subchannel) as Subchannel;
  view.getRealSubchannel = () => ({ createCall }) as RealSubchannel;
  return view;
}
