"""A Pascal VOC folder: photos in `JPEGImages`, and the names of each split's in `ImageSets`."""

import re

from fastimg.errors import SourceError
from fastimg.format.manifest import SPLIT_SYNONYMS
from fastimg.options import Options
from fastimg.sources.signatures import is_image_file, stem_of, without_extension
from fastimg.sources.splits import usual_name
from fastimg.sources.text import composed
from fastimg.sources.trees.description import Selection
from fastimg.sources.trees.finder import no_image
from fastimg.sources.trees.folders import Meaning
from fastimg.sources.trees.members import Member, lines_of
from fastimg.sources.trees.samples import GroupedFiles, is_image

_BOTH = "trainval"
_PATH = re.compile(
    r"(?P<root>.*/)?(?:(?P<role>JPEGImages|SegmentationClass|SegmentationObject)/(?P<name>.+)"
    rf"|ImageSets/(?:(?P<task>Main|Segmentation)/)?(?P<split>{'|'.join(SPLIT_SYNONYMS)}|{_BOTH})\.txt)",
    re.IGNORECASE,
)


def voc_folder(members: list[Member], options: Options) -> tuple[GroupedFiles, list[Selection]] | None:
    """With `annotations=` it is read for detection, and otherwise for segmentation if it has masks."""
    if not any("imagesets/" in member.name.lower() for member in members if not is_image(member)):
        return None
    files: dict[tuple[str, str], dict[str, Member]] = {}
    unused = []
    for member in members:
        if (match := _PATH.fullmatch(member.name)) and (match["split"] or is_image(member)):
            name = (match["split"] or "").lower() or composed(without_extension(match["name"]))
            role = (match["role"] or match["task"] or "").lower()
            files.setdefault((match["root"] or "", role), {})[name] = member
        elif "imagesets/" not in member.name.lower():
            unused.append(member)
    samples, selections = GroupedFiles([], {}, unused=unused), []
    mask_of: dict[Member, Member | None] = {}
    for root in [root for root, role in files if role == "jpegimages"]:
        photos, masks = files[root, "jpegimages"], files.get((root, "segmentationclass"), {})
        mask_of |= {photo: masks.get(name) for name, photo in photos.items()}
        tasks = ("segmentation", "", "main")[:: 1 if masks and not options.annotations else -1]
        if not (lists := next((files[root, task] for task in tasks if (root, task) in files), None)):
            return None
        # `trainval` repeats two others, so it is taken only on request, or where one of those is missing.
        is_joint = _BOTH in lists and (options.split == _BOTH or "train" not in map(usual_name, lists))
        for split, file in lists.items():
            if (split == _BOTH) == is_joint or usual_name(split) == "test":
                names = [stem_of(line) if is_image_file(line) else line for line in lines_of(file, options)]
                images = [photos[name] for name in names if name in photos]
                selections.append(Selection(file.name, split, {"image": images}))
                if missing := [name for name in names if name not in photos]:
                    samples.warnings.append(no_image(file.full_name, missing))
    if not mask_of:
        return None
    if not (listed := [mask_of[photo] for selection in selections for photo in selection.leads]):
        raise SourceError(f"the lists in {root}ImageSets name none of the images in {root}JPEGImages")
    samples.names, samples.meanings = [photo.name for photo in mask_of], [Meaning(None, ())] * len(mask_of)
    samples.columns["image"] = list(mask_of)
    if all(listed) or (any(listed) and not options.annotations):
        samples.columns["mask"], samples.images = list(mask_of.values()), ["image", "mask"]
    elif any(listed):
        samples.notes.append("did not use SegmentationClass, which has masks for only some of these images")
    if any(role == "segmentationobject" for _, role in files):
        samples.notes.append("did not use the masks in SegmentationObject; layout= can name them")
    return samples, selections
