import type { PolicyConfig } from '../../resources/model/clusters';
import type { Policy, PolicyContext, PolicyType } from '../policy';
import { roundRobin } from './round-robin';

const POLICIES = new Map<string, PolicyType>([['round_robin', roundRobin]]);

export function createPolicy({ name, settings }: PolicyConfig, context: PolicyContext): Policy {
  const type = POLICIES.get(name);
  if (!type) throw new Error(`There is no policy named ${name}`);
  return type.create(settings, context);
}
