import type { XdsDump } from './index';

/** Linkerd has no ACK or NACK. */
export const LINKERD_STATES: ReadonlyMap<string, string> = new Map([
  ['REQUESTED', 'awaited'],
  ['ACKED', 'accepted'],
  ['NACKED', 'rejected'],
  ['DOES_NOT_EXIST', 'not found'],
]);

/** The state of the identity and of each served port. */
export function linkerdStates({ linkerd }: XdsDump): {
  subject: string;
  state: string;
  error: string | undefined;
}[] {
  const { identity, inbound = [] } = linkerd ?? {};
  const ports = inbound.map(({ port, policy, state = 'default', error }) => ({
    subject: `Inbound port ${port}`,
    state: `${policy} (${state})`,
    error: error?.message,
  }));
  if (!identity) return ports;
  const { name, state, expiresAt, error } = identity;
  const own = {
    subject: `Identity ${name}`,
    state: state === 'ready' ? `ready until ${expiresAt}` : state,
    error: error ?? (state === 'expired' ? `it expired at ${expiresAt}` : undefined),
  };
  return [own, ...ports];
}
