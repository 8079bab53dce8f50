// The words and the severity that the page gives each state.
import type { ClusterDump, EndpointDump, ServerDump } from '../../inspect/dump';
import type { ResourceDump } from '../../watchers/store/dump';
import type { Badge } from './model';

export const good = (text: string): Badge => ({ tone: 'good', text });
export const quiet = (text: string): Badge => ({ tone: 'quiet', text });
const warning = (text: string): Badge => ({ tone: 'warning', text });
export const bad = (text: string): Badge => ({ tone: 'bad', text });

export const isTrouble = (badge: Badge | undefined): badge is Badge =>
  badge?.tone === 'bad' || badge?.tone === 'warning';

export function serverBadge({ state, error }: ServerDump): Badge {
  if (state === 'closed') return bad('closed');
  if (state === 'connected') return good('connected');
  return error ? bad('unreachable') : quiet(state === 'waiting' ? 'reconnecting' : state);
}

const RESOURCE_FAULTS = {
  NACKED: 'update rejected',
  DOES_NOT_EXIST: 'missing',
  RECEIVED_ERROR: 'server error',
  TIMEOUT: 'timed out',
};

/** A resource that is as it should be has none. Trouble is milder while a good value serves. */
export function resourceBadge({ state, version, error }: ResourceDump): Badge | undefined {
  const trouble = version === undefined ? bad : warning;
  if (state === 'ACKED') return error ? trouble('error') : undefined;
  if (state === 'REQUESTED') return error ? trouble('unavailable') : quiet('waiting');
  return trouble(RESOURCE_FAULTS[state]);
}

export function endpointBadge({ ejected, failingChecks, connection, health }: EndpointDump): Badge {
  if (ejected) return bad('ejected');
  if (failingChecks) return bad('failing checks');
  if (connection === 'failed') return bad('unreachable');
  if (health === 'UNHEALTHY' || health === 'TIMEOUT') return bad('unhealthy');
  if (health === 'DEGRADED') return warning('degraded');
  if (health === 'DRAINING') return quiet('draining');
  return connection === 'ready' ? good('ready') : quiet(connection ?? 'not in use');
}

export const isUsable = (endpoint: EndpointDump): boolean =>
  endpoint.health !== 'DRAINING' && endpointBadge(endpoint).tone !== 'bad';

export function clusterBadge({ error, kind, endpoints }: ClusterDump): Badge {
  if (error) return error.stage === 'connection' ? quiet('warming') : bad('broken');
  if (endpoints.length === 0) return kind ? bad('no endpoints') : quiet('warming');
  const usable = endpoints.filter(isUsable).length;
  const hasTrouble = endpoints.some(endpoint => isTrouble(endpointBadge(endpoint)));
  return (usable === 0 ? bad : hasTrouble ? warning : good)(`${usable} of ${endpoints.length} up`);
}
