import type { LinkerdContext } from '../context';
import { OutboundTap } from './outbound';
import { TapServer } from './server';

/** Opens the tap port, if the client has a tap identity to serve. */
export function startTap(context: LinkerdContext): void {
  const { config, identity, taps, env } = context;
  if (!config.tap || !identity) return;
  const server = new TapServer(config.tap, identity, taps, env);
  env.tap = new OutboundTap(taps);
  context.addDump('tap', () => server.describe());
  context.onClose(() => server.close());
}
