// The policies that no controller sends.
import { rangeBits } from '../../routing/address-bits';
import type { LinkerdConfig } from '../config';
import { ANY_REQUEST } from '../routes/match';
import type { Authorization, PortPolicy, Rule } from './policy';

const networksOf = (networks: readonly string[]): Authorization['networks'] =>
  networks.flatMap(network => {
    const [address = '', length] = network.split('/');
    const range = rangeBits(address, Number(length));
    return range === undefined ? [] : [{ range, except: [] }];
  });

export const LOOPBACK: Authorization = {
  isAudit: false,
  networks: networksOf(['127.0.0.1/32', '::1/128']),
  callers: 'any',
};

export const EVERY_REQUEST: Rule = {
  match: ANY_REQUEST,
  resembles: () => true,
  route: { name: 'the default route', labels: {}, authorizations: [] },
  filters: [],
};

const policyOf = (name: string, authorizations: Authorization[]): PortPolicy => ({
  name,
  protocol: 'detect',
  labels: {},
  addresses: [],
  authorizations,
  rules: [EVERY_REQUEST],
});

/** Takes the place of a policy that can't be used, since the one before may allow too much. */
export const UNUSABLE = policyOf('the unusable policy', []);

/** Stands until the controller has answered, since any other might allow more than it will. */
export const PENDING = policyOf('the wait for a policy', []);

export function defaultPolicyOf(config: LinkerdConfig['inbound']): PortPolicy {
  const { defaultPolicy: name, clusterNetworks } = config;
  const authorization: Authorization = {
    isAudit: name === 'audit',
    networks: networksOf(name.startsWith('cluster-') ? clusterNetworks : ['0.0.0.0/0', '::/0']),
    callers: name.endsWith('-authenticated') ? { identities: new Set(), suffixes: [''] } : 'any',
  };
  return policyOf(`the default policy "${name}"`, name === 'deny' ? [] : [authorization]);
}
