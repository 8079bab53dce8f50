export { asTarget, editRequest, rewrittenPath } from '../../routing/rewrite';
