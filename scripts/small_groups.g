# Writes the catalogue behind the name SmallGroup(n,k). It needs GAP with the packages
# SmallGrp, TransGrp and PrimGrp:
#
#     gap -q scripts/small_groups.g > flowsim/groups/small_groups.txt
#
# The generators fix the order of the elements, on which stored runs depend. Another version of GAP
# may choose others, so keep the lines that are there, and only add new ones.

LARGEST := 63;;  # order 64 alone would nearly double the number of groups

SetPrintFormattingStatus("*stdout*", false);
Print("# Order, number and permutation generators, written by scripts/small_groups.g with GAP ",
      GAPInfo.Version, ".\n",
      "# The groups and their numbers are those of the Small Groups Library of Hans Ulrich Besche,\n",
      "# Bettina Eick and Eamonn O'Brien.\n");
for order in [2 .. LARGEST] do
  for number in [1 .. NrSmallGroups(order)] do
    image := Image(MinimalFaithfulPermutationRepresentation(SmallGroup(order, number)));
    generators := SmallGeneratingSet(image);
    Assert(0, IdGroup(Group(generators)) = [order, number]);
    words := List(generators, each -> ReplacedString(String(each), " ", ""));
    Print(order, " ", number, " ", JoinStringsWithSeparator(words, ","), "\n");
  od;
od;
QUIT;
