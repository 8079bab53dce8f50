export { applyEdits } from '../../routing/header-edits';
