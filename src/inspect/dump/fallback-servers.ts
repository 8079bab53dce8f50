import type { ResourceDump } from '../../watchers/store/dump';

/**
 * With fallback servers, a dump lists one name under several. Whether a later server's entry is the
 * one to show: the first that has a value serves, and an answer says more than a request.
 */
export function supersedes(later: ResourceDump, earlier: ResourceDump | undefined): boolean {
  if (!earlier) return true;
  if (earlier.version !== undefined) return false;
  return earlier.state === 'REQUESTED' || later.version !== undefined;
}
